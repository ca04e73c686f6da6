"""The library functions behind the commands, a file each."""
