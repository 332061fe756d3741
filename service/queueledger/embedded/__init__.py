"""Local servers that run as child processes, and the installation of their programs."""
