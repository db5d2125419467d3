"""`torch.compile` for a GPU that is not here: the real Dynamo, AOTAutograd and Inductor, with the device replaced."""
