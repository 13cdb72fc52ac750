"""The Python interface. It joins the control of a world to a view of its output."""
