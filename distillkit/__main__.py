from distillkit.cli import main

main(prog_name="distillkit")
