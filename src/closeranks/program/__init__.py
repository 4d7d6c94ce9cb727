"""Makes a newcomer the same program as the rank that it replaces. It needs no torch.

folder.py    where an agent keeps the code and the records to rehearse against
pins.py      the copy of the job's code that each agent keeps
importer.py  a worker imports the user's modules from that copy
readings.py  what a set-up reads from outside, recorded and answered again: clocks, entropy, small files
temporary.py the temporary folders and files of a set-up, which a newcomer takes over
record.py    the set-up record, which the seat's memory holds
set_up_times.py  when set-ups ran, and so which files a restarted one may make anew
runner.py    runs the script, and runs it again in the same process when a spare needs that
leftovers.py what one run of the script leaves in the process, and how it is taken out
classes.py   a second run gets the first run's class objects, so that compiled code still applies
"""
