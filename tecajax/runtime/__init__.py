"""Devices, hosts, memory limits, prefetching and progress bars."""
