"""Tries changes on copies of a loop's model and batches, in a child process, and reports what each gains."""
