"""The command line. Commands are imported only when they are run, so that --help stays quick."""
