"""Puts maskops into grammar libraries and serving engines that users cannot edit."""
