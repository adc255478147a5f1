"""A checkpoint's file, its content, its checks and its migrations."""
