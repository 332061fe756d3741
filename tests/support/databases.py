"""Databases on a shared PostgreSQL server."""

import uuid

import asyncpg


async def administer(postgres, statement):
    connection = await asyncpg.connect(postgres.url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def create_database(postgres, template="template1"):
    """Returns its name."""
    name = f"test{uuid.uuid4().hex[:12]}"
    await administer(postgres, f"CREATE DATABASE {name} TEMPLATE {template}")
    return name
