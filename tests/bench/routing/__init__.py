"""How much of their prompts two engines find cached, behind each of several routers."""
