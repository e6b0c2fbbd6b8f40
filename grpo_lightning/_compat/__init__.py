"""Every use of another library's private names, in one file for each library. setup.cfg bounds their versions."""
