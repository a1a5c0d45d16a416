"""Workers on the nodes of a Ray cluster.

    replica -> socket pair -> remote.py -> Ray's client -> host.py (an actor) -> socket pair -> worker

Ray places each actor, accounts for its resources, and notices when its node fails. The worker is the usual
one, and its channel's bytes are passed on unread.
"""
