"""What the course needs inside Jupyter: `%%torchrun`, kernel messages and the lessons' files."""
