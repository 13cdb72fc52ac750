"""nbdist without a notebook: the `nbdist` command, and the stand-in that looks after a named world."""
