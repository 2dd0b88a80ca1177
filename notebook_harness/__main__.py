from notebook_harness.cli import app

if __name__ == "__main__":
    app(prog_name="notebook-harness")
