"""What is wrong with a launch: rules about its machine code, and observers that watch it run. It needs only numpy."""
