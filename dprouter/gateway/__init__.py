"""A request's way through: routes, the body, the relay and upstream connections."""
