"""A thin HTTP/1.1 server on llhttp, the parser of aiohttp, uvicorn and Node.js."""
