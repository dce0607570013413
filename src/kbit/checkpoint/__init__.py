"""Files and folders: one reader, one writer, and one installer that puts weights in a model."""
