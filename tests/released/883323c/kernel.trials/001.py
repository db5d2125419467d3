KERNEL_TYPE = "softmax"


def kernel_fn(x):
    return x.double().softmax(-1).to(x.dtype)
