"""Read and write delimited text, spreadsheets, Parquet and DataFrames."""
