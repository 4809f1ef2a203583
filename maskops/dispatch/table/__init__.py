"""The measurements that the selector ranks backends by."""
