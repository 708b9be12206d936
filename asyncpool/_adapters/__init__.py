"""What a job can run on, or with: threads, processes and resources."""
