"""What layers are built from: weights that they declare, and a recorder that turns their calls into a plan."""
