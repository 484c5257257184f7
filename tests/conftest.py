pytest_plugins = ["support.browsers", "support.enrolled_fleet", "support.served_models"]
