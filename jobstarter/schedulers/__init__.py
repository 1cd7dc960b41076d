"""What the node side knows of each scheduler, behind one interface."""
