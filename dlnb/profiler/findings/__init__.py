"""Rules that read a recording and say what slows the work down."""
