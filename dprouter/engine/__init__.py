"""How to run one engine, and how to talk to it. Which ones should run is for `fleet`."""
