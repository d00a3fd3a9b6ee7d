"""The API process: routes, guards, stored scenes and the playground."""
