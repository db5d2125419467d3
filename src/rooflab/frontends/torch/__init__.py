"""The stand-in for torch's GPU: its tensors, its operators and `torch.cuda`."""
