"""Keeps a script's writes away from the user's files. docs/scripts.md has the levels.

An overlay is passed over if the working folder is on Lustre or GPFS, has a mount below it, or holds
files of another owner or group. Under Landlock alone, a folder past 100,000 files is a link, which
`find .` passes over, and a file that compiled code makes in /dev/shm is left behind. A script's
process can outlive its case only if the agent itself gets SIGKILL.
"""
