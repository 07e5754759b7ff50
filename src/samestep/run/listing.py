from samestep.runs.listing import main, rows

if __name__ == "__main__":
    main()
