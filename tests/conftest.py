pytest_plugins = ["support.enrolled_fleet", "support.served_models"]
