"""Workers on EC2, and files in S3."""
