"""Reads commits, trees and file contents through the REST and GraphQL APIs."""
