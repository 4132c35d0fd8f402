"""Disposable processes, on this machine or on Ray, and the devices that they use."""
