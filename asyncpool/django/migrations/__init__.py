"""Django finds the migrations here."""
