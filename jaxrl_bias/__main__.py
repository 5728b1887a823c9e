from jaxrl_bias.cli import main

main()
