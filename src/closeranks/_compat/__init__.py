"""Every private torch name that closeranks uses, and every difference between torch versions."""
