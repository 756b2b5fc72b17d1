"""From users' files to batches of tokens.

- `text`, `records`, `messages`, `parquet`, `token_files`, `compressed`: reading the files.
- `vocabulary`, `chat`, `tokenizing`: converting them to tokens.
- `store`, `cache`: keeping the tokens on disk.
- `splits`, `corpus`, `order`: making sequences, and choosing each rank's sequences.
"""
