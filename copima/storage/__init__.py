"""The output directory: its files, its portable state and the index over them. Imports no Scrapy."""
