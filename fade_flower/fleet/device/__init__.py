"""What `fade join` runs beside a SuperNode, in place of Flower's SuperExec. It needs no torch."""
