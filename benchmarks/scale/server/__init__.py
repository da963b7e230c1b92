"""What runs inside the servers: the paced worker, and each connector's copies on the link."""
