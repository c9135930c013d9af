"""Images, tables, audio, video and files, which are copied at the call and stored on a thread of their own."""
