"""The engine that resumes exactly, and the seeding that it rests on."""
