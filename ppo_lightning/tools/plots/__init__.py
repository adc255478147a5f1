"""Pictures of finished or running runs, from their folders."""
