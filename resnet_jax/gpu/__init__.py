"""The devices: their memory, compiler, sensors and data sheets."""
