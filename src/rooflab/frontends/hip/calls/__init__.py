"""The HIP calls that the stand-in serves, by subject. Each is a function that `api.serves` registers."""
