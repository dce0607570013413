"""An optimizer's state: its storage, paging, loading and checks."""
