"""Keeps the user's files as an undisturbed run would leave them. It needs no torch.

overlay.py       a private view of the file system, backed by a scratch folder
diversion.py     whose calls go to an overlay, and when
callers.py       whether a call is the script's own
interception.py  the replacements for `open`, `os.rename`, `torch.save` and the like
noting.py        what they tell the journal
handles.py       file objects that the script keeps open
logs.py          files that grow step by step, and are cut back when the steps are run again
shared_logs.py   such files with several writers
handlers.py      logs that roll over, and lines that wait in memory
trackers.py      TensorBoard's event files
journal.py       an undo log of files that are made, rewritten, moved and removed; undo.py has its entries
set_up_files.py  what the set-up writes and the loop removes
outputs.py       what the set-up writes and the loop changes, for checkpoints to hold
removals.py      what the set-up removes, for a resume to put back
renamed_folders.py  folders that another run of the set-up names otherwise
usage.py         what the loops read and write in stores: databases.py and rows.py for SQLite, shelves.py,
                 hdf5.py and lmdb_stores.py
"""
