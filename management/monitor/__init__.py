"""The console monitor: a live picture of a broker, made from its HTTP API alone.

     queries --> model, trouble --> views, frame --> terminal
        ^              |                                 |
        +---- query -- state <---------- keys <----------+

Requests run in threads of their own. All else happens in `app`'s loop, which never waits for them.
"""
