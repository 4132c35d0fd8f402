"""The advice as a patch to the script, manifest or Compose file that it was asked for."""
