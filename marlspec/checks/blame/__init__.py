"""Finding the line behind a fault. Nothing here runs until a fault has been found."""
