"""The web console. Each page shows the API's responses to the signed-in user."""
