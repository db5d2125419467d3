"""What stands between users' code and a GPU that is not here: one folder for each library that asks for the GPU."""
